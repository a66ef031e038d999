"""The keys of a config, checked as they are read, with a record of those that nothing read."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from placesim.errors import PlacesimError
from placesim.formatting import clip

_MOST_SIZE = 2**24
_LONGEST_VALUE = 40
# Settings of training, generation and numerics, which leave every shape as it is.
_HARMLESS = re.compile(
    r"""^_ | token | drop | eps | init | rope | theta | loss | coef | jitter | softcap | mtp | nextn
    | multiplier | scal | ^output_ | ^summary_ | ^swiglu_ | version | dtype | label
    | unsloth | ^transformers | ^is_llama_config$
    | beam | penalty | ngram | _length$ | ^top_[kp]$ | ^tie_ | ^use_(cache|bfloat16)$
    | ^(architectures|auto_map|bad_words_ids|cache_implementation|chunk_size_feed_forward|do_sample
        |early_stopping|ep_size|finetuning_task|gradient_checkpointing|is_decoder|max_window_layers
        |model_type|n_ctx|n_group|norm_topk_prob|num_return_sequences|prefix|pretraining_tp
        |problem_type|original_max_position_embeddings|remove_invalid_values|reorder_and_upcast_attn
        |return_dict.*|seq_aux|task_specific_params|temperature|tf_legacy_loss|topk_group
        |topk_method|torchscript|typical_p|attn_implementation|use_routing_bias|pad_vocab.*)$""",
    re.VERBOSE,
)
_OF_THE_WORK = re.compile(
    r"expert|moe|lora|rank|layer|head|attn|attention|window|hidden|intermediate|ssm|mamba|conv|kv"
    r"|cross|encoder|parallel|bias|dim|size|mlp|ffn|chunk|spars|quant|compress|norm|recurr|loop"
    r"|block|index|latent|hybrid|gate|embed|act\b|activation|alibi"
)


class Keys:
    """One JSON object of a config. `defaults` stand in for the keys that it leaves out."""

    def __init__(
        self, values: Mapping[str, Any], place: str = "", defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.values, self.place, self.defaults = values, place, defaults or {}
        self._read: set[str] = set()

    def get(self, *keys: str) -> Any:
        """Return the value under the first of a key's spellings that has one, or None."""
        return self._find(keys)[1]

    def count(
        self, *keys: str, default: int | None = None, least: int = 1, most: int = _MOST_SIZE
    ) -> int:
        """Return a whole number. Without a default, the key is required."""
        key, value = self._find(keys)
        if value is None and default is None:
            raise PlacesimError(f"{self.place}{key}: this key is required")
        if value is None and default is not None:
            return default
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"it must be a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float, most: float = _MOST_SIZE) -> float:
        """Return a positive number."""
        if (value := self.get(key)) is None:
            return default
        if type(value) not in (int, float) or not 0 < value <= most:
            raise self.refuse(key, f"it must be a number above 0, and at most {most:,}")
        return float(value)

    def flag(self, *keys: str, default: bool = False) -> bool:
        """Return a key that is true or false."""
        key, value = self._find(keys)
        if not isinstance(value, bool | None):
            raise self.refuse(key, "it must be true or false")
        return default if value is None else value

    def choice(self, known: Collection[str], *keys: str, default: str | None = None) -> str:
        """Return a name, which must be among those `known`. Without a default, it is required."""
        key, value = self._find(keys)
        if value is None and default is None:
            raise PlacesimError(f"{self.place}{key}: this key is required")
        if not isinstance(value := default if value is None else value, str) or value not in known:
            raise self.refuse(key, f"placesim knows {', '.join(sorted(known))}")
        return value

    def items(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        """Return a list of strings or of whole numbers, which is empty if the key is left out."""
        if (value := self.get(key)) is None:
            return []
        if not isinstance(value, list) or not all(isinstance(each, kind) for each in value):
            raise self.refuse(key, f"it must be a list of {'names' if kind is str else 'numbers'}")
        if length is not None and len(value) < length:
            raise PlacesimError(f"{self.place}{key}: it has {len(value)} of {length} layers")
        return value

    def table(self, *keys: str) -> "Keys":
        """Return an object inside this one, which is empty if the key is left out."""
        key, value = self._find(keys)
        if not isinstance(value, dict | None):
            raise self.refuse(key, "it must be an object")
        return Keys(value or {}, f"{self.place}{key}.")

    def expect(self, key: str, *allowed: object) -> None:
        """Refuse a key that is given, and has none of the values that placesim can count."""
        if (value := self.get(key)) is not None and value not in allowed:
            raise self.refuse(key)

    def refuse(self, key: str, cause: str = "") -> PlacesimError:
        """Return the error for a key's value."""
        value = clip(json.dumps(self.get(key), ensure_ascii=False), _LONGEST_VALUE)
        cause = cause or "that changes the work in a way that placesim cannot count"
        return PlacesimError(f"{self.place}{clip(key, _LONGEST_VALUE)} is {value}: {cause}")

    def list_unread(self) -> list[str]:
        """Return the unknown keys that are set. Raise for one whose name is of the model's work."""
        unread = [key for key, value in self.values.items() if value and key not in self._read]
        unknown = [key for key in unread if not _HARMLESS.search(key)]
        for key in filter(_OF_THE_WORK.search, unknown):
            raise self.refuse(key, "placesim does not know this key of such a model")
        return unknown

    def _find(self, keys: tuple[str, ...]) -> tuple[str, Any]:
        self._read.update(keys)
        # A null in the file outranks a default, as it does in transformers.
        defaults = self.defaults if self.values.keys().isdisjoint(keys) else {}
        found = ((key, each.get(key)) for each in (self.values, defaults) for key in keys)
        return next(((key, value) for key, value in found if value is not None), (keys[0], None))

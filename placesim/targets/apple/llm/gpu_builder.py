"""A decoder as it is exported for the GPU, with whole matrices and fused attention."""

from collections.abc import Sequence

from placesim.frontends.llm.builder import HEAD
from placesim.ir import Tensor
from placesim.targets.apple.llm.builder import PackageBuilder


class GpuBuilder(PackageBuilder):
    """A builder whose norms, rotations and attention are one op each."""

    is_fused = True

    def transpose(self, name: str, x: Tensor, perm: tuple[int, ...]) -> Tensor:
        """Add a permutation of the axes, which is a view if it moves only axes of size 1."""
        moved = [axis for axis in perm if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(name, x, tuple(x.shape[axis] for axis in perm))
        return super().transpose(name, x, perm)

    def add_head(self, x: Tensor) -> Sequence[Tensor]:
        """Add the last norm and the logits, among which the app finds the largest."""
        if self.step.phase == "prefill":
            x = self.token(f"{HEAD}:last", x, self.step.seq - 1)
        return [self.add_logits(self.norm("model.norm", x))]

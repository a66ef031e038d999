"""The words for the roofline family's diagnostics."""

from placesim.ir.diagnostics import Message

MESSAGES: dict[str, Message] = {
    "converted": lambda old, new: (
        f"{', '.join(old)} is simulated as {new} (rules.converted_float)."
    ),
    "bytes_only": (
        "That changes bytes here, and not the rate of arithmetic. Unpacking is taken as free."
    ),
    "integer_kernels": (
        "A matmul with such weights runs as MatMulNBits, and an op on int8 activations as its "
        "QLinear kernel. For a conv's weights alone, only bytes change."
    ),
    "nan_guards": (
        "softmax x{count:,} is followed by IsNaN and Where, which PyTorch's exporters add to "
        "attention with a boolean mask. An export with no mask, or a float one, lacks them and is "
        "faster."
    ),
    "packed_in_floats": (
        "MatMulNBits computes in floats here, as its accuracy_level is not 4. At 4, which ONNX "
        "Runtime gives to a matmul with a dequantised weight, it computes in int8 and takes "
        "another time."
    ),
    "genai": (
        "The graph is the one that GenAI's model builder writes with -p int4 -e cpu, whose prefill "
        "computes the logits of every position."
    ),
    "float_weights": "Float weights are held in 16 bits; --set weights=int8 quantises them too.",
}

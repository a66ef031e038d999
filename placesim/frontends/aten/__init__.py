"""PyTorch's aten ops: one vocabulary for op tables, logs, exported programs and torch MLIR."""

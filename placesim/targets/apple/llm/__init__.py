"""Language models as Core ML packages, on the ANE or on the GPU."""

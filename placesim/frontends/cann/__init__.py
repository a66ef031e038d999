"""CANN, the software of Huawei's Ascend: its names, tensor formats, kernel configs and traces."""

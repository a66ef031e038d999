"""The names, tensor formats and kernel configs of CANN, the software of Huawei's Ascend."""

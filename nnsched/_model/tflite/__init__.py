"""TFLite models. Reading them needs LiteRT's schema. Nothing is converted: each step is a smaller TFLite model.

Inputs and outputs have the signature's names, or else the tensors'. An input can be resized along the axes that the
model marks as free, or that `shapes=` frees. The DEQUANTIZE and DENSIFY of float16 and sparse weights count as part of
those weights. IF and WHILE stay whole.
"""

"""PyTorch. A call passes through only the layers that it needs; each makes ordinary calls, which find the next.

dynamo -> dtensor -> plain (autocast, `out`) -> autograd -> operator -> the launch
"""

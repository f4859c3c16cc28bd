"""The output layer of a model whose file does not quantize it."""

import torch
from torch import Tensor, nn


class DenseOutputLayer(nn.Linear):
    """Gives float32 logits whatever the model's dtype is. In bfloat16, the likeliest tokens' logits would often tie."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = weight
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype.itemsize > 2:
            return super().forward(input)
        needs_gradients = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        if input.is_cuda and input.dtype == weight.dtype and not needs_gradients:
            # This product copies no weights, but torch has it only on a GPU, and without gradients.
            logits = torch.mm(input.reshape(-1, self.in_features), weight.t(), out_dtype=torch.float32)
            logits = logits.view(*input.shape[:-1], self.out_features)
        else:
            logits = nn.functional.linear(input.float(), weight.float())
        return logits if self.bias is None else logits + self.bias

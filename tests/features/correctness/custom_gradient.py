"""A product of two tensors, with a gradient for the second that a test chooses."""

import torch


def product(second_gradient):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, y):
            context.save_for_backward(x, y)
            return x * y

        @staticmethod
        def backward(context, incoming):
            x, y = context.saved_tensors
            return incoming * y, second_gradient(incoming, x)

    return Product.apply

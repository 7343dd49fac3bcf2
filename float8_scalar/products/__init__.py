"""The one product of an input with a weight, which every layer calls. It knows no `nn.Module`."""

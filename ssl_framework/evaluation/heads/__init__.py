"""The heads that are more than a linear layer. Each is a module that can be built again from its state."""

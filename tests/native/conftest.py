from support.stacks import stacks

__all__ = ["stacks"]

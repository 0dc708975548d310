"""Commands and rendering. The logic lives in the packages that they call."""

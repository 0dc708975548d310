"""One module for each kind of task. Its `run` takes the task's JSON arguments and returns a JSON object."""

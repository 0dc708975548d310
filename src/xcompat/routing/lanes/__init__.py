"""Fast lanes in torch.nn.functional, for convolution and attention calls whose route is settled.

A Python kernel in the dispatcher costs a model that is bound by launches about a tenth of its time. A lane
repeats what the router did with an equal call, without the way through the dispatcher. It decides nothing:
new calls, failed calls and calls by any other name reach the router. So do calls under a dispatch mode, since
selective checkpointing needs the same ops each time.
"""

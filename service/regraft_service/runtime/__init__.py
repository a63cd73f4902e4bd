"""Everything that hands a graph to TensorFlow: running, shapes, op policy, devices."""

"""One package for each method of training, and the components that methods are trained with."""

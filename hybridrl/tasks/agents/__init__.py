"""Training an agent as it is: the APIs that it calls, and the tree of tokens that they leave."""

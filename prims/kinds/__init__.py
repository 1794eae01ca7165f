"""Operation descriptors, one module for each kind, and the attributes that go with them."""

"""Classes that put `router.distribute` into other libraries' training loops. Only these modules import them."""

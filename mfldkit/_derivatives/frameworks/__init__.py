"""Functions written in PyTorch or JAX, made to look like operations of autograd.

    wrappers         `from_torch` and `from_jax`
    operation        the operation, whose rules ask a backend
    backend          what is asked of a framework
    torch_backend    PyTorch's answers
    torch_networks   the networks that a function uses, kept from change
    jax_backend      JAX's answers
    unwrapped        the error for a function that should have been wrapped

Only the modules named after a framework import it, and they are loaded when a function is wrapped.
"""

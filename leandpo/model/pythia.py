from leandpo.model.precision import has_exact_keys  # noqa: F401

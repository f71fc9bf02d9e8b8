from leandpo.probe import check_packs  # noqa: F401

from leandpo.planning.plan import count_planned_workers  # noqa: F401

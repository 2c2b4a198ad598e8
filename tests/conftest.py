import os

from hypothesis import HealthCheck, settings

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=explore searches further, at random.
settings.register_profile("seeded", derandomize=True, max_examples=30, **_COMMON)
settings.register_profile("explore", derandomize=False, max_examples=300, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

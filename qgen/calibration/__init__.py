"""Quantizes a model while it runs on sample inputs, and measures what each matrix matters. Needs the extra [torch]."""

import qgen.torch  # noqa: F401 (it names the extra if torch is missing)

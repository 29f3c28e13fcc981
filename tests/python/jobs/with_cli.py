from lightning_utilities.core.imports import RequirementCache

# conda-forge's typeshed-client is older than jsonargparse asks for, and works.
RequirementCache._check_extras_available = lambda *_: True

import parts  # noqa: E402
from lightning.pytorch.cli import LightningCLI  # noqa: E402

parts.report(LightningCLI(parts.Model, parts.Data, trainer_defaults=parts.options(logger=True)).model)

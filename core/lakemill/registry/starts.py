"""What a variant trains from: a version that the user chose, or the one that an experiment or a record names."""

from lakemill.errors import UsageError
from lakemill.registry import retraining
from lakemill.registry.model_records import ModelRecord, read_model_record
from lakemill.registry.registry import Registry
from lakemill.storage import Location
from lakemill.storage.artifacts import Prepared
from lakemill.storage.variants import Variant


def of_variant(registry: Registry, variant: Variant, scratch: Location) -> Prepared:
    if record := read_model_record(registry.home, variant.reproduces):
        return _as_recorded(registry, record, scratch)
    if variant.parent:
        return _chosen(registry, variant.parent, scratch)
    if variant.experiment:
        number = variant.experiment.champion
        return retraining.start_beside(registry, registry.resolve(str(number)) if number else None, scratch)
    return retraining.choose_start(registry, scratch)


def _chosen(registry: Registry, ref: str, scratch: Location) -> Prepared:
    home, version = registry.home, registry.resolve(ref)
    record = read_model_record(home, version.model_id)
    if record is None:
        raise UsageError(f"Version {version.number} has no record under {home.root}, so it cannot be a parent.")
    if version.erased and not home.config.retrain.allow_erased_parent:
        raise UsageError(f"{version.erased_warning} Choose another parent, or set retrain.allow_erased_parent.")
    parent = retraining.describe(version.number, record, version.erasures)
    if changed := retraining.changed_shape(parent, home.config):
        raise UsageError(
            f"Version {version.number} cannot be continued, since its {changed} config differs. "
            f"`lakemill trace model {version.number}` shows it: set the same, or drop --parent."
        )
    parent = retraining.with_weights(registry, version, parent, scratch)
    parent, no_branch = retraining.with_branch(home, parent, record)
    return Prepared(ancestor=parent, no_branch=no_branch)


def _as_recorded(registry: Registry, record: ModelRecord, scratch: Location) -> Prepared:
    if record.parent_version is None:
        return Prepared()
    home, cannot = registry.home, f"Version {record.version} cannot be reproduced"
    theirs, whose = read_model_record(home, record.parent_model_id), f"its parent, version {record.parent_version}"
    if theirs is None:
        raise UsageError(f"{cannot}: the record of {whose}, is lost. Run `lakemill repair`.")
    parent = retraining.describe(record.parent_version, theirs, [])
    if record.trained.parent_step:
        branch = theirs.trained.before_decay
        if not (branch and home.locate(branch.uri).exists()):
            raise UsageError(
                f"{cannot}: `gc` has freed the checkpoint of step {record.trained.parent_step:,} of {whose}. "
                "To keep a version reproducible, give its parent an alias too, or raise keep.versions."
            )
        parent = parent.model_copy(update={"branch": branch})
    if version := registry.by_model_id(theirs.model_id):
        parent = retraining.with_weights(registry, version, parent, scratch)
    elif not retraining.has_weights(home, parent):
        raise UsageError(f"{cannot}: `gc` has freed the weights of {whose}, and it was deleted from the registry.")
    return Prepared(ancestor=parent)

"""Keeping each message's generation when a topic is read again, since age decides among duplicates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill_etl.ingestion.ledger import InputProgress
from lakemill_etl.tables.parts import PartFile, read_part
from lakemill_etl.tables.store import Tables


def with_ages(tables: Tables, parts: list[PartFile], inputs: dict[str, InputProgress]) -> dict[str, InputProgress]:
    """Note the generations of the rows in these files of `raw`, which are about to be read again."""
    ages = {name: dict(item.ages) for name, item in inputs.items()}
    for part in parts:
        for rows in read_part(tables.home.locate(part.uri), ["input", "generation", "position"]):
            for row in rows.group_by(["input", "generation"]).aggregate([("position", "max")]).to_pylist():
                own = ages[row["input"]]
                own[row["generation"]] = max(own.get(row["generation"], 0), row["position_max"])
    return {name: item.model_copy(update={"ages": ages[name]}) for name, item in inputs.items()}


def as_old_as_before(rows: pa.Table, inputs: dict[str, InputProgress]) -> pa.Table:
    """Give the rows that have been read before the generation that they had then."""
    generations = rows["generation"].to_numpy()
    for name, item in inputs.items():
        for generation, last in item.ages.items():
            is_earlier = pc.and_(pc.equal(rows["input"], name), pc.less_equal(rows["position"], last)).to_numpy()
            generations = np.where(is_earlier, np.minimum(generations, generation), generations)
    return rows.set_column(rows.schema.get_field_index("generation"), "generation", pa.array(generations))

"""What `lowcast.torch.from_pretrained` did with a tiny model of each family."""

import json
from pathlib import Path

from lowcast._models.trials import Outcome

TABLE_FILE = Path(__file__).with_name("own_trials.json")


def outcome_of(model_type: str) -> Outcome:
    return Outcome[json.loads(TABLE_FILE.read_bytes()).get(model_type, "untried").upper()]

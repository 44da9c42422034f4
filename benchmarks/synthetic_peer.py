"""Train one of SDV's models with its defaults. `benchmarks.synthetic` runs this file in the peers' own environment.

Arguments: the model's name, a CSV file of training rows, and the path of the results without its suffix.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import sdv
import torch
from sdv.metadata import Metadata
from sdv.single_table import CTGANSynthesizer, TVAESynthesizer

SYNTHESIZERS = {"CTGAN": CTGANSynthesizer, "TVAE": TVAESynthesizer}


def main(model_name: str, train_file: str, output_stem: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    train = pd.read_csv(train_file)
    # Stated, because SDV's detection replaces columns that it takes for personal data with fake values.
    columns = {name: {"sdtype": "numerical" if train[name].dtype.kind in "if" else "categorical"} for name in train}
    synthesizer = SYNTHESIZERS[model_name](Metadata.load_from_dict({"tables": {"table": {"columns": columns}}}))
    start = time.process_time()
    synthesizer.fit({"table": train})
    trained = time.process_time()
    samples = synthesizer.sample(len(train))["table"]
    record = {"train_seconds": trained - start, "sample_seconds": time.process_time() - trained}
    samples.to_csv(f"{output_stem}.csv", index=False)
    Path(f"{output_stem}.json").write_text(json.dumps(record | {"version": sdv.__version__}))


if __name__ == "__main__":
    main(*sys.argv[1:])

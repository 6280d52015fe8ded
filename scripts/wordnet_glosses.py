"""Write WordNet's glosses as train.csv and eval.csv, labelled with their 45 lexicographer files.

    python scripts/wordnet_glosses.py /usr/share/wordnet FOLDER    # Debian's wordnet-base

The classes are the work of WordNet's lexicographers at Princeton University.
"""

import argparse
import csv
import random
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, help="the folder with data.noun")
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", type=int, default=32_000, help="training examples")
    parser.add_argument("--eval", type=int, default=10_000, help="evaluation examples")
    arguments = parser.parse_args()

    rows = [
        (line.partition("|")[2].strip(), line.split()[1])
        for part in ("noun", "verb", "adj", "adv")
        for line in (arguments.wordnet / f"data.{part}").read_text("utf-8").splitlines()
        if not line.startswith(" ")  # the licence
    ]
    if arguments.train + arguments.eval > len(rows):
        parser.error(f"there are only {len(rows)} glosses")
    random.Random(0).shuffle(rows)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, chosen in (("train", rows[: arguments.train]), ("eval", rows[-arguments.eval :])):
        with (arguments.out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *chosen])


if __name__ == "__main__":
    main()

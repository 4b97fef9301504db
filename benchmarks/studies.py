"""Both papers' studies at the small scale. Each table is copied to results/studies/ when its study ends.

The work is kept in studies/, and resumes. Start the script once for each core, with OMP_NUM_THREADS=1.
"""

import shutil

from common import RESULTS, arguments

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.research.studies.config import shipped_studies

# It stands in for the original BYOL's checkpoint: a ResNet-50 on ImageNet too, but a supervised one.
STAND_IN = "resnet50.a1_in1k"
PAPERS_STUDIES = [name for name in shipped_studies() if name not in ("distillation", "byol-probe")]

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=PAPERS_STUDIES, help="the studies to run; by default, all")
    given = parser.parse_args()
    keep_freed_memory()
    for name in given.names:
        result = regraft.study(name, data=given.data, encoder=STAND_IN)
        shutil.copy(result.folder / "table.csv", RESULTS / "studies" / f"{name}.csv")
        if (result.folder / "curves.csv").exists():
            shutil.copy(result.folder / "curves.csv", RESULTS / "studies" / f"{name}-curves.csv")
        print(result.table)

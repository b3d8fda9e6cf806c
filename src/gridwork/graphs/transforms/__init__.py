"""The built-in transforms. Each is a function from `Graph` to `Graph`, as a user's is."""

from gridwork.graphs.transforms.epilogues import fuse_epilogues
from gridwork.graphs.transforms.fusing import fuse
from gridwork.graphs.transforms.tidying import remove_dead_work, remove_repeated_work

BUILT_IN = (remove_repeated_work, remove_dead_work, fuse, fuse_epilogues, remove_dead_work)

"""Every difference between TensorFlow's releases, and every private name of it that we use."""

import tensorflow.compat.v1 as tf

from graphsync.compat.arithmetic import *
from graphsync.compat.classes import *
from graphsync.compat.control_flow import *
from graphsync.compat.devices import *
from graphsync.compat.graphs import *
from graphsync.compat.interception import *
from graphsync.compat.keras import *
from graphsync.compat.patching import *
from graphsync.compat.sessions import *
from graphsync.compat.symbols import *
from graphsync.compat.training import *
from graphsync.compat.values import *
from graphsync.compat.versions import *

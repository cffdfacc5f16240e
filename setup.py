"""The build is described in pyproject.toml. This file only explains a build that cannot work."""

import sys
import sysconfig

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(
        "truelap does not support free-threaded Python: it needs the GIL to hold other threads "
        "still while it attaches to CUDA. Install it in the usual build of Python."
    )

from setuptools import setup

setup()

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# As in a worker: on older CPUs oneDNN is off by default, and channels-first convolutions need it.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

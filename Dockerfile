# scalemark inside NVIDIA's MXNet container, whose MXNet runs on an H100. See docs/install.md.
# This file has never been built. The imports at its end make a mistake show early.

# The full name of the image nvidia/mxnet:24.06-py3, from NVIDIA's NGC catalog or your mirror.
ARG MXNET_IMAGE
FROM ${MXNET_IMAGE}
ENV SCALEMARK_MXNET_PYTHON=/usr/bin/python3
WORKDIR /opt/scalemark
COPY . .

# GluonCV's own requirements would replace the NumPy and OpenCV that MXNet was built against.
RUN $SCALEMARK_MXNET_PYTHON -c 'import numpy; print("numpy==" + numpy.__version__)' >/tmp/numpy.txt \
    && $SCALEMARK_MXNET_PYTHON -m pip install --no-cache-dir --constraint /tmp/numpy.txt \
        autocfg matplotlib pandas pillow portalocker pyyaml requests scipy tqdm uv yacs \
    && $SCALEMARK_MXNET_PYTHON -m pip install --no-cache-dir --no-deps \
        --constraint src/scalemark/machine/requirements/common.txt gluoncv

# The container's Python is 3.10, so scalemark gets its own. A build sees no GPU to choose from.
ARG TORCH_BACKEND=cu126
ENV UV_PYTHON_INSTALL_DIR=/opt/python
RUN $SCALEMARK_MXNET_PYTHON -m uv python install 3.11 \
    && PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 make setup TORCH_BACKEND=$TORCH_BACKEND \
        PYTHON="$($SCALEMARK_MXNET_PYTHON -m uv python find --no-project --managed-python 3.11)" \
    && ln -s /opt/scalemark/.venv/bin/scalemark /usr/local/bin/
# For `make` in another checkout, as in the nightly job.
ENV PYTHON=/opt/scalemark/.venv/bin/python

# MXNet itself cannot be imported until a driver is there.
RUN $SCALEMARK_MXNET_PYTHON -c 'import autocfg, cv2, yacs' \
    && $SCALEMARK_MXNET_PYTHON -c 'from importlib.util import find_spec as f; assert f("mxnet") and f("gluoncv")' \
    && .venv/bin/python -c 'import scalemark, torch, torchvision'
CMD ["scalemark", "doctor"]

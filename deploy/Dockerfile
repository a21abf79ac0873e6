# The coordinator's image (--build-arg ROLE=server) and a hospital's (ROLE=node). They differ in their pins.
# With --build-arg GPU=true, a hospital's image also has TensorFlow's CUDA libraries.
# The build context is the repository's root. It needs no BuildKit.

# Debian 12, or any Debian image that already has Python 3.11 with its venv module.
ARG BASE=debian:bookworm-slim

# A new volume takes its owner from the directory that it covers.
FROM ${BASE} AS interpreter
RUN set -e; \
    if ! python3 -c 'import ensurepip' 2>/dev/null; then \
        apt-get update; \
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv; \
        rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb; \
    fi; \
    useradd --uid 10001 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin fedmdd; \
    install -d -o fedmdd -g fedmdd -m 700 /state/server /state/node /cache /data /results

# Here and below, bytecode is compiled now, since a read-only root cannot keep it later.
FROM interpreter AS source
COPY client common deploy server /app/
COPY fedmdd /app/fedmdd
RUN set -e; \
    mkdir /app/bin; \
    printf '#!/bin/sh\nexec /opt/fedmdd/bin/python -P -m fedmdd "$@"\n' >/app/bin/fedmdd; \
    python3 -m compileall -q /app; \
    chmod -R a+rX /app; \
    chmod a+x /app/bin/fedmdd

# A stage of its own, so that no wheel stays behind in the image. With wheels in requirements/wheels,
# nothing is downloaded. TensorFlow's C++ headers are 360 MB that nothing reads.
FROM interpreter AS libraries
ARG ROLE=node
COPY requirements/${ROLE}.txt requirements/wheel[s] /pins/
RUN set -e; \
    if ls /pins/*.whl >/dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/pins; fi; \
    python3 -m venv /opt/fedmdd; \
    /opt/fedmdd/bin/pip install --requirement /pins/${ROLE}.txt --no-deps --only-binary :all: \
        --no-cache-dir --no-compile --disable-pip-version-check --progress-bar off; \
    rm -rf /opt/fedmdd/lib/*/site-packages/tensorflow/include; \
    python3 -m compileall -q -j 0 -x /tests/ /opt/fedmdd/lib

# Without BuildKit every stage is built, so this one tests GPU itself. The host supplies NVIDIA's driver.
FROM libraries AS cuda
ARG ROLE=node
ARG GPU=false
COPY requirements/cuda.txt /pins/
RUN set -e; \
    if [ "$GPU" = false ]; then exit 0; fi; \
    if [ "$GPU $ROLE" != "true node" ]; then \
        echo "GPU must be false, or true with ROLE=node. Got GPU=$GPU and ROLE=$ROLE." >&2; exit 1; \
    fi; \
    if ls /pins/*.whl >/dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/pins; fi; \
    /opt/fedmdd/bin/pip install --requirement /pins/cuda.txt --no-deps --only-binary :all: \
        --no-cache-dir --no-compile --disable-pip-version-check --progress-bar off

# The weights of every pretrained encoder, for the node alone: from requirements/weights, or else downloaded.
# Only the modules that list, fetch and verify them are copied, so that a change to other source repeats no
# download. COPY needs one source that exists, so the pins accompany the optional directory.
FROM libraries AS weights
ARG ROLE=node
COPY common/fedmdd_common/arrays.py common/fedmdd_common/errors.py /fetch/fedmdd_common/
COPY common/fedmdd_common/runtime/lazy.py /fetch/fedmdd_common/runtime/
COPY common/fedmdd_common/storage/files.py common/fedmdd_common/storage/pinned_weights.py \
    common/fedmdd_common/storage/weight_files.py /fetch/fedmdd_common/storage/
COPY common/fedmdd_common/signals/speech/pretrained /fetch/fedmdd_common/signals/speech/pretrained/
COPY requirements/${ROLE}.txt requirements/weight[s] /fetch/weights/
RUN set -e; \
    mkdir /opt/weights; \
    if [ "$ROLE" = node ]; then \
        PYTHONPATH=/fetch FEDMDD_WEIGHTS=/fetch/weights /opt/fedmdd/bin/python -c 'from pathlib import Path; \
            from fedmdd_common.signals.speech.pretrained import list_pinned_weights; \
            from fedmdd_common.storage.weight_files import copy_weights; \
            [copy_weights(weights, Path("/opt/weights")) for weights in list_pinned_weights()]'; \
    fi; \
    rm -rf /fetch; \
    chmod -R a+rX /opt/weights

FROM interpreter
ENV PATH=/app/bin:/opt/fedmdd/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1 \
    FEDMDD_SERVER_HOME=/state/server FEDMDD_NODE_HOME=/state/node \
    FEDMDD_CACHE=/cache/features NUMBA_CACHE_DIR=/cache/numba FEDMDD_WEIGHTS=/opt/weights
USER 10001:10001
ENTRYPOINT ["fedmdd"]
COPY --from=cuda /opt/fedmdd /opt/fedmdd
COPY --from=weights /opt/weights /opt/weights
COPY --from=source /app /app

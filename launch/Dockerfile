# From the root of the checkout: docker build --file launch/Dockerfile --tag IMAGE .
FROM python:3.11-slim

# tpu or cuda. JAX's wheels bring the accelerator's libraries; the driver is the host's.
ARG ACCELERATOR=tpu
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /opt/visuomotor

# The lock comes first, so that a change to the code reuses this layer.
COPY requirements/ requirements/
RUN pip install --requirement requirements/runtime.txt
COPY . .
RUN pip install --constraint requirements/dev.txt ".[${ACCELERATOR},wandb]"

WORKDIR /workspace
# No shell in between: the trainer has to receive SIGTERM itself.
ENTRYPOINT ["visuomotor"]

# Adds Concordia to an image that has Python 3.12 or later and glibc. From the repository's root:
#
#   docker build -f deploy/Dockerfile --build-arg BASE=my-server -t my-server:protected .
#
# Concordia gets a virtual environment of its own, so the base's packages stay as they are.
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
USER 0
# Debian's own Python needs a package for venv. On a base without apt, install the like of these.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-venv
COPY . /source
RUN python3 -m venv /opt/concordia && /opt/concordia/bin/pip install --no-cache-dir /source

FROM ${BASE}
USER 0
COPY --from=build /opt/concordia /opt/concordia
# Links, since its directory on PATH would hide the base's python.
RUN ln -s /opt/concordia/bin/concordia /opt/concordia/bin/concordia-run /usr/local/bin/
# The base's Python can import concordia.integrations. Its own packages come first in sys.path.
RUN /opt/concordia/bin/python -c "import site; print(site.getsitepackages()[0])" \
    > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/concordia.pth"
USER 10001:10001
# This clears the base's ENTRYPOINT and CMD: give the whole command when you run the image.
ENTRYPOINT ["concordia-run", "--"]

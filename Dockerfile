# Unbuilt: this file has not been through `docker build`. See docs/replicas.md.
FROM python:3.11-slim-bookworm

# g++ builds the CPU kernels. It stays, because Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# On Linux, PyPI's torch brings its CUDA libraries, so the one image serves GPUs and CPUs.
COPY . /src
RUN pip install --no-cache-dir '/src[otel,ray]' && rm -rf /src

# A named volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 mmserve \
    && install -d -o mmserve -g mmserve /home/mmserve/huggingface
USER mmserve
WORKDIR /home/mmserve
ENV HF_HOME=/home/mmserve/huggingface

EXPOSE 8000
ENTRYPOINT ["mmserve", "serve", "--host", "0.0.0.0"]
CMD ["--help"]

# docker build -f packaging/Dockerfile -t tensorfold .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

# The binary needs no CUDA toolkit. `docker run --gpus all` brings the driver.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 999 --create-home --home-dir /data tensorfold
COPY --from=build /installed/bin/tensorfold /usr/local/bin/
COPY LICENSE NOTICE THIRD_PARTY_NOTICES.md /usr/share/doc/tensorfold/
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 999
# Models, saved prefixes, and the kernels that the driver has compiled.
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["tensorfold"]
CMD ["serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]

# A server for one model folder, without torch:
#     docker build -t bertie .
#     docker run -p 8080:8080 -e BERTIE_API_KEY -v "$PWD/model:/model:ro" bertie
FROM python:3.12 AS build
WORKDIR /app
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY src src
# This image has the compiler that the int8 kernels need.
RUN pip wheel --no-cache-dir --no-deps --wheel-dir wheels .

FROM python:3.12-slim
WORKDIR /app
COPY requirements-slim.txt .
RUN pip install --no-cache-dir -r requirements-slim.txt
COPY --from=build /app/wheels wheels
RUN pip install --no-cache-dir --no-deps --no-index --find-links wheels bertie
USER 65534
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/live')"]
CMD ["bertie", "serve", "/model", "--host", "0.0.0.0", "--port", "8080", "--reload"]

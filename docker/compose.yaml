# Dagster, a Spark cluster, MinIO and a source database on one host. See docs/guides/docker.md.
# Each port number is used once, and is listed under `expose`: the tests move it to a free one.
name: lakehouse

x-confined: &confined
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-lakehouse: &lakehouse
  <<: *confined
  build: {context: .., dockerfile: docker/Dockerfile, target: lakehouse}

x-health: &health
  interval: 30s
  timeout: 30s
  retries: 3
  start_period: 3m
  start_interval: 3s

x-s3: &s3
  AWS_ENDPOINT_URL: http://object-store:9000
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run ./new-secrets}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run ./new-secrets}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-dagster: &dagster
  DAGSTER_DB_PASSWORD: ${DAGSTER_DB_PASSWORD:?run ./new-secrets}

x-cluster: &cluster
  bucket: {condition: service_completed_successfully}
  spark-worker-1: {condition: service_healthy}
  spark-worker-2: {condition: service_healthy}

services:
  object-store:
    <<: *confined
    build: {context: .., dockerfile: docker/Dockerfile, target: minio}
    command: minio server --address object-store:9000 /var/lib/lakehouse/data
    environment:
      MINIO_ROOT_USER: ${S3_ACCESS_KEY:?run ./new-secrets}
      MINIO_ROOT_PASSWORD: ${S3_SECRET_KEY:?run ./new-secrets}
      MINIO_BROWSER: "off"
      MINIO_CALLHOME_ENABLE: "off"
      MINIO_UPDATE: "off"
    volumes: ["objects:/var/lib/lakehouse/data"]
    expose: [9000]
    ports: ["127.0.0.1:9000:9000"]
    healthcheck:
      <<: *health
      test: [CMD, curl, --fail, --silent, "http://object-store:9000/minio/health/cluster"]

  bucket:
    <<: *lakehouse
    restart: "no"
    command: [python3, -c, "import s3fs; s3fs.S3FileSystem().makedirs('lake', exist_ok=True)"]
    environment: *s3
    depends_on:
      object-store: {condition: service_healthy}

  spark-master:
    <<: *lakehouse
    command: spark-class org.apache.spark.deploy.master.Master --host spark-master --port 7077 --webui-port 8080
    expose: [7077, 8080]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *health
      test: curl --fail --silent http://spark-master:8080/json/ | grep -q ALIVE

  spark-worker-1:
    <<: *lakehouse
    command: >-
      spark-class org.apache.spark.deploy.worker.Worker --host spark-worker-1 --webui-port 8081
      --cores 2 --memory 2g --work-dir /var/lib/lakehouse/work spark://spark-master:7077
    environment: *s3
    expose: [8081]
    depends_on:
      spark-master: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: curl --fail --silent http://spark-worker-1:8081/json/ | grep -q 'masterurl.*spark://'

  spark-worker-2:
    <<: *lakehouse
    command: >-
      spark-class org.apache.spark.deploy.worker.Worker --host spark-worker-2 --webui-port 8082
      --cores 2 --memory 2g --work-dir /var/lib/lakehouse/work spark://spark-master:7077
    environment: *s3
    expose: [8082]
    depends_on:
      spark-master: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: curl --fail --silent http://spark-worker-2:8082/json/ | grep -q 'masterurl.*spark://'

  spark-connect:
    <<: *lakehouse
    profiles: [connect]
    command: >-
      spark-submit --class org.apache.spark.sql.connect.service.SparkConnectServer
      --master spark://spark-master:7077 --conf spark.ui.port=4050
      --conf spark.connect.grpc.binding.address=spark-connect --conf spark.connect.grpc.binding.port=15002
    environment:
      <<: *s3
      SPARK_LOCAL_HOSTNAME: spark-connect
    expose: [15002, 4050]
    depends_on: *cluster
    healthcheck:
      <<: *health
      test: [CMD, python3, -c, "import socket; socket.create_connection(('spark-connect', 15002)).close()"]

  source-db:
    image: postgres:18
    restart: unless-stopped
    command: postgres -c wal_level=logical -c max_slot_wal_keep_size=5GB
    environment:
      PGPORT: 5433
      POSTGRES_DB: shop
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${SHOP_DB_PASSWORD:?run ./new-secrets}
      SHOP_SYNC_PASSWORD: ${SHOP_SYNC_PASSWORD:?run ./new-secrets}
    volumes:
      - source-db:/var/lib/postgresql
      - ./shop/source.sql:/docker-entrypoint-initdb.d/source.sql:ro
    expose: [5433]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, source-db, --username, shop]  # by TCP, which opens after the set-up

  dagster-db:
    image: postgres:18
    restart: unless-stopped
    environment:
      PGPORT: 5432
      POSTGRES_DB: dagster
      POSTGRES_USER: dagster
      POSTGRES_PASSWORD: ${DAGSTER_DB_PASSWORD:?run ./new-secrets}
    volumes: ["dagster-db:/var/lib/postgresql"]
    expose: [5432]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, dagster-db, --username, dagster]

  # Dagster's code locations. Runs start inside them, so they are Spark's drivers.
  shop-code:
    <<: *lakehouse
    command: dagster api grpc --host shop-code --port 4000 --python-file /opt/lakehouse/shop/definitions.py
    environment:
      <<: [*s3, *dagster]
      SPARK_LOCAL_HOSTNAME: shop-code
      SPARK_URL: spark://spark-master:7077
      LAKEHOUSE_WAREHOUSE: s3://lake/shop
      SHOP_URL: postgresql://lake:${SHOP_SYNC_PASSWORD:?run ./new-secrets}@source-db:5433/shop?publication=lakehouse
    volumes: ["run-logs:/var/lib/lakehouse/logs"]
    expose: [4000]
    depends_on:
      <<: *cluster
      dagster-db: {condition: service_healthy}
      source-db: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, dagster, api, grpc-health-check, --host, shop-code, --port, "4000"]

  flights-code:
    <<: *lakehouse
    command: dagster api grpc --host flights-code --port 4001 --module-name lakehouse_assets.demo.definitions
    environment:
      <<: [*s3, *dagster]
      SPARK_LOCAL_HOSTNAME: flights-code
      LAKEHOUSE_DEMO_SPARK: spark://spark-master:7077
      LAKEHOUSE_DEMO_WAREHOUSE: s3://lake/flights
      LAKEHOUSE_DEMO_INSTANCE: /opt/lakehouse/dagster
    volumes: ["run-logs:/var/lib/lakehouse/logs"]
    expose: [4001]
    depends_on:
      <<: *cluster
      dagster-db: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, dagster, api, grpc-health-check, --host, flights-code, --port, "4001"]

  dagster-webserver:
    <<: *lakehouse
    command: >-
      dagster-webserver --host dagster-webserver --port 3000 --workspace /opt/lakehouse/dagster/workspace.yaml
    environment: *dagster
    volumes: ["run-logs:/var/lib/lakehouse/logs"]
    expose: [3000]
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      shop-code: {condition: service_healthy}
      flights-code: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, curl, --fail, --silent, "http://dagster-webserver:3000/server_info"]

  dagster-daemon:
    <<: *lakehouse
    command: dagster-daemon run --workspace /opt/lakehouse/dagster/workspace.yaml
    environment: *dagster
    volumes: ["run-logs:/var/lib/lakehouse/logs"]
    depends_on:
      dagster-webserver: {condition: service_healthy}  # which has created Dagster's tables by then
    healthcheck:
      <<: *health
      test: [CMD, dagster-daemon, liveness-check]

networks:
  default:
    name: lakehouse  # Spark refuses host names with an underscore, which the usual name would put in them

volumes:
  dagster-db:
  objects:
  run-logs:
  source-db:

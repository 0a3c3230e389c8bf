site_name: anabranch
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorial-batch.md
      - tutorial-live.md
      - tutorial-workflow.md
  - Coming from another system:
      - from-spark.md
      - from-flink.md
      - from-temporal.md
  - Batch jobs:
      - streams.md
      - collectors.md
      - columns.md
      - files.md
      - parquet.md
      - partitions.md
      - tables.md
      - typed-records.md
      - errors.md
  - Engines:
      - engines.md
      - clusters.md
      - hadoop.md
      - federation.md
      - adding-an-engine.md
  - Live jobs:
      - live.md
      - time.md
      - timers.md
      - services.md
      - connectors.md
      - following.md
      - kafka.md
      - postgres.md
      - change-capture.md
  - Durable objects:
      - vats.md
      - async.md
      - async-edits.md
      - effects.md
      - state.md
      - large-state.md
      - guarantees.md
      - simulator.md
      - authority.md
      - web.md
      - pubsub.md
  - Workflows and programs:
      - workflows.md
      - strategies.md
      - rescaling.md
      - writing-a-strategy.md
      - programs.md
      - transactions.md
  - In production:
      - deployment.md
      - sharing.md
      - operating.md
      - dashboard.md
      - telemetry.md
      - store.md
  - Reference:
      - cli.md
      - api.md
      - benchmarks.md
      - architecture.md
      - papers.md

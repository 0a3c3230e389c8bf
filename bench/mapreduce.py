"""WordCount on Hadoop's local job runner: ours, the usual Python job, and Java's."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines
from bench import inputs
from bench.measure import race, ratio

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
MAPPER = """
import sys
write = sys.stdout.write
for line in sys.stdin:
    for word in line.split():
        write(word + "\\t1\\n")
"""
REDUCER = """
import sys
last, total = None, 0
for line in sys.stdin:
    word, count = line.split("\\t")
    if word != last:
        if last is not None:
            sys.stdout.write(f"{last}\\t{total}\\n")
        last, total = word, 0
    total += int(count)
if last is not None:
    sys.stdout.write(f"{last}\\t{total}\\n")
"""
LIBRARY = "org.apache.hadoop.mapreduce.lib"


def wordcount():
    """100 MB of Zipf words on Hadoop, with two tasks at a time"""
    from data_servers import maven_jars
    from hadoop import HADOOP

    os.environ["HADOOP_CLASSPATH"], path = f"{maven_jars(*HADOOP)}/*", inputs.text()
    half = os.path.getsize(path) // 2 + 1
    with engines.MapReduce(workers=2) as engine, tempfile.TemporaryDirectory() as folder:

        def peer(own):
            jobs = engine._new_jobs()
            out = Path(jobs.folder.removeprefix("file:"), "out")
            common = {
                "mapreduce.task.io.sort.mb": 100,  # Hadoop's default
                "mapreduce.input.fileinputformat.inputdir": f"file:{path}",
                "mapreduce.input.fileinputformat.split.minsize": half,
                "mapreduce.output.fileoutputformat.outputdir": f"file:{out}",
                "mapreduce.job.reduces": 2,
                "mapreduce.job.output.key.class": "org.apache.hadoop.io.Text",
            }
            job = jobs.submit(jobs.folder, [], common | own)
            while not jobs.is_over(job, jobs.folder):
                pass
            lines = (x for part in out.glob("part-*") for x in part.read_text().splitlines())
            counts = {word: int(count) for word, count in (line.split("\t") for line in lines)}
            jobs.close(interrupted=False)
            return counts

        def streaming():
            Path(folder, "map.py").write_text(MAPPER)
            Path(folder, "reduce.py").write_text(REDUCER)
            command = ["java", "-cp", os.environ["HADOOP_CLASSPATH"]]
            command += ["org.apache.hadoop.streaming.HadoopStreaming"]
            for name in ("local.map.tasks.maximum", "local.reduce.tasks.maximum", "job.reduces"):
                command += ["-D", f"mapreduce.{name}=2"]
            command += ["-D", f"mapreduce.input.fileinputformat.split.minsize={half}"]
            command += ["-D", f"hadoop.tmp.dir={folder}"]
            for role, file in (("mapper", "map"), ("combiner", "reduce"), ("reducer", "reduce")):
                command += [f"-{role}", f"{sys.executable} {folder}/{file}.py"]
            with tempfile.TemporaryDirectory() as work:
                command += ["-input", path, "-output", f"{work}/out"]
                subprocess.run(command, check=True, capture_output=True)
                lines = (
                    x for p in Path(work).glob("out/part-*") for x in p.read_text().splitlines()
                )
                return {word: int(count) for word, count in (line.split("\t") for line in lines)}

        def cold():
            with engines.MapReduce(workers=2) as fresh:
                return words.with_engine(fresh).flat_map(str.split).collect(c.frequencies())

        java = {
            "mapreduce.job.inputformat.class": f"{LIBRARY}.input.TextInputFormat",
            "mapreduce.job.map.class": f"{LIBRARY}.map.TokenCounterMapper",
            "mapreduce.job.combine.class": f"{LIBRARY}.reduce.IntSumReducer",
            "mapreduce.job.reduce.class": f"{LIBRARY}.reduce.IntSumReducer",
            "mapreduce.job.output.value.class": "org.apache.hadoop.io.IntWritable",
        }
        words = ab.read_text(path)
        contenders = {
            "ours, with a new JVM": cold,
            "Hadoop Streaming, with a new JVM": streaming,
            "ours, warm": lambda: (
                words.with_engine(engine).flat_map(str.split).collect(c.frequencies())
            ),
            "Java, warm": lambda: peer(java),
        }
        ours, usual, warm, theirs = race(contenders, inputs.word_counts(), rounds=3).values()
    ratio("Hadoop Streaming / ours", usual / ours, at_least=1.85)
    ratio("Java / ours", theirs / warm)


BENCHMARKS = {"mapreduce": wordcount}

package anabranch;

import java.io.*;
import java.util.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.*;
import org.apache.hadoop.io.*;
import org.apache.hadoop.mapreduce.*;

/**
 * The job of one stage. Its plan has a line for each map task, of spans of files. Each span holds
 * the frames of one input of one task. A job without reducers runs its tasks in the mappers.
 * Otherwise the mappers send the frames through the shuffle, and each reducer runs a task.
 */
public class Stage {
  /** The key of a frame, in the order of these three. */
  static BytesWritable key(int task, int input, int number) {
    return new BytesWritable(
        java.nio.ByteBuffer.allocate(12).putInt(task).putInt(input).putInt(number).array());
  }

  static int part(BytesWritable key, int index) {
    return java.nio.ByteBuffer.wrap(key.getBytes()).getInt(4 * index);
  }

  public static class Line extends InputSplit implements Writable {
    Text spans = new Text();

    public long getLength() { return 0; }
    public String[] getLocations() { return new String[0]; }
    public void write(DataOutput out) throws IOException { spans.write(out); }
    public void readFields(DataInput in) throws IOException { spans.readFields(in); }
  }

  public static class Plan extends InputFormat<Object, Object> {
    public List<InputSplit> getSplits(JobContext job) throws IOException {
      List<InputSplit> splits = new ArrayList<>();
      Path path = new Path(job.getConfiguration().get("anabranch.plan"));
      try (DataInputStream file = path.getFileSystem(job.getConfiguration()).open(path)) {
        for (int count = file.readInt(); count > 0; count--) {
          Line line = new Line();
          line.spans.set(Wire.read(file));
          splits.add(line);
        }
      }
      return splits;
    }

    public RecordReader<Object, Object> createRecordReader(InputSplit split, TaskAttemptContext task) {
      return new RecordReader<Object, Object>() {
        public void initialize(InputSplit split, TaskAttemptContext task) {}
        public boolean nextKeyValue() { return false; }
        public Object getCurrentKey() { return null; }
        public Object getCurrentValue() { return null; }
        public float getProgress() { return 0; }
        public void close() {}
      };
    }
  }

  interface Frames {
    void take(int task, int input, int number, byte[] frame) throws IOException, InterruptedException;
  }

  /** A span is task, input, start, stop and path, with tabs between. */
  static void read(InputSplit split, Configuration settings, Frames frames)
      throws IOException, InterruptedException {
    for (String span : ((Line) split).spans.toString().split("\n")) {
      String[] fields = span.split("\t", 5);
      Path path = new Path(fields[4]);
      try (FSDataInputStream file = path.getFileSystem(settings).open(path)) {
        file.seek(Long.parseLong(fields[2]));
        for (int number = 0; file.getPos() < Long.parseLong(fields[3]); number++) {
          frames.take(Integer.parseInt(fields[0]), Integer.parseInt(fields[1]), number, Wire.read(file));
        }
      }
    }
  }

  public static class Running extends Mapper<Object, Object, Object, Object> {
    public void run(Context task) throws IOException, InterruptedException {
      Python.run(task, python -> read(task.getInputSplit(), task.getConfiguration(),
          (index, input, number, frame) -> {
            if (input > 0) Formats.read(frame, task, records -> python.send(input, records));
            else python.send(input, frame);
          }));
    }
  }

  public static class Routing extends Mapper<Object, Object, BytesWritable, BytesWritable> {
    public void run(Context task) throws IOException, InterruptedException {
      read(task.getInputSplit(), task.getConfiguration(),
          (index, input, number, frame) -> task.write(key(index, input, number), new BytesWritable(frame)));
    }
  }

  public static class ByTask extends Partitioner<BytesWritable, BytesWritable> {
    public int getPartition(BytesWritable key, BytesWritable frame, int count) { return part(key, 0); }
  }

  public static class Reducing extends Reducer<BytesWritable, BytesWritable, Object, Object> {
    public void run(Context task) throws IOException, InterruptedException {
      Python.run(task, python -> {
        while (task.nextKeyValue()) {
          python.send(part(task.getCurrentKey(), 1), task.getCurrentValue().copyBytes());
        }
      });
    }
  }
}

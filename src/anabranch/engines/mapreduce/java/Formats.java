package anabranch;

import java.io.*;
import java.util.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.*;
import org.apache.hadoop.mapreduce.*;
import org.apache.hadoop.mapreduce.task.TaskAttemptContextImpl;
import org.apache.hadoop.util.ReflectionUtils;

/** A user's InputFormat and OutputFormat. What is read goes to Python as pickles of plain values. */
public class Formats {
  interface Batches {
    void take(byte[] records) throws IOException;
  }

  private static InputFormat<?, ?> format(Configuration settings) throws ClassNotFoundException {
    Class<?> type = settings.getClassByName(settings.get("anabranch.format"));
    return (InputFormat<?, ?>) ReflectionUtils.newInstance(type, settings);
  }

  static List<byte[]> splits(Configuration settings) throws Exception {
    List<byte[]> found = new ArrayList<>();
    for (InputSplit split : format(settings).getSplits(Job.getInstance(settings))) {
      DataOutputBuffer out = new DataOutputBuffer();
      out.writeUTF(split.getClass().getName());
      ((Writable) split).write(out);
      found.add(Arrays.copyOf(out.getData(), out.getLength()));
    }
    return found;
  }

  /** The description is the settings of the format, and then one of its splits. */
  static void read(byte[] description, TaskAttemptContext task, Batches batches)
      throws IOException, InterruptedException {
    DataInputStream in = new DataInputStream(new ByteArrayInputStream(description));
    List<byte[]> pairs = new ArrayList<>();
    for (int count = in.readInt(); count > 0; count--) pairs.add(Wire.read(in));
    Configuration settings = Wire.configure(new Configuration(task.getConfiguration()), pairs);
    TaskAttemptContext own = new TaskAttemptContextImpl(settings, task.getTaskAttemptID());
    try {
      Object split = ReflectionUtils.newInstance(settings.getClassByName(in.readUTF()), settings);
      ((Writable) split).readFields(in);
      try (RecordReader<?, ?> reader = format(settings).createRecordReader((InputSplit) split, own)) {
        reader.initialize((InputSplit) split, own);
        for (boolean more = reader.nextKeyValue(); more; ) {
          DataOutputBuffer out = new DataOutputBuffer();
          out.write('(');
          for (; more && out.getLength() < 1 << 16; more = reader.nextKeyValue()) {
            try {
              pickle(reader.getCurrentKey(), out);
              pickle(reader.getCurrentValue(), out);
            } catch (java.nio.charset.MalformedInputException error) {
              throw new IOException(split + " has Text that is not UTF-8. Use ab.read_text(encoding=).");
            }
            out.write(0x86); // a pair
          }
          out.writeBytes("l.");
          batches.take(Arrays.copyOf(out.getData(), out.getLength()));
        }
      }
    } catch (ClassNotFoundException error) {
      throw new IOException(error);
    }
  }

  private static void pickle(Object value, DataOutputStream out) throws IOException {
    if (value instanceof BinaryComparable) {
      BinaryComparable data = (BinaryComparable) value;
      if (value instanceof Text) Text.validateUTF8(data.getBytes(), 0, data.getLength());
      out.write(value instanceof Text ? 'X' : 'B');
      out.writeInt(Integer.reverseBytes(data.getLength()));
      out.write(data.getBytes(), 0, data.getLength());
    } else if (value == null || value instanceof NullWritable) {
      out.write('N');
    } else if (value instanceof BooleanWritable) {
      out.write(((BooleanWritable) value).get() ? 0x88 : 0x89);
    } else if (value instanceof FloatWritable || value instanceof DoubleWritable) {
      out.writeBytes("F" + value + "\n");
    } else if (value instanceof LongWritable || value instanceof IntWritable
        || value instanceof VLongWritable || value instanceof VIntWritable
        || value instanceof ShortWritable || value instanceof ByteWritable) {
      out.writeBytes("L" + value + "\n");
    } else if (value instanceof ArrayWritable) {
      out.write('(');
      for (Writable item : ((ArrayWritable) value).get()) pickle(item, out);
      out.write('l');
    } else if (value instanceof MapWritable) {
      out.write('(');
      for (Map.Entry<Writable, Writable> entry : ((MapWritable) value).entrySet()) {
        pickle(entry.getKey(), out);
        pickle(entry.getValue(), out);
      }
      out.write('d');
    } else {
      throw new IOException(value.getClass().getName() + " has no form in Python. Use an "
          + "InputFormat that gives Text, BytesWritable, numbers, arrays or maps.");
    }
  }

  /** Its frames are keys and values in turn, and numbers are text. */
  public static class Writing extends Mapper<Object, Object, Object, Object> {
    private Object key;

    public void run(Context task) throws IOException, InterruptedException {
      try {
        Stage.read(task.getInputSplit(), task.getConfiguration(), (index, input, number, data) -> {
          if (number % 2 == 0) key = writable(task.getOutputKeyClass(), data);
          else task.write(key, writable(task.getOutputValueClass(), data));
        });
      } catch (IOException | RuntimeException error) {
        report(task, error);
        throw error;
      }
    }
  }

  private static Object writable(Class<?> type, byte[] data) {
    if (type == Text.class) return new Text(data);
    if (type == BytesWritable.class) return new BytesWritable(data);
    if (type == NullWritable.class) return NullWritable.get();
    String text = Wire.text(data);
    if (type == BooleanWritable.class) return new BooleanWritable(text.equals("True"));
    if (type == IntWritable.class) return new IntWritable(Integer.parseInt(text));
    if (type == LongWritable.class) return new LongWritable(Long.parseLong(text));
    if (type == FloatWritable.class) return new FloatWritable(Float.parseFloat(text));
    return new DoubleWritable(Double.parseDouble(text));
  }

  /** Leave the reason where the client finds it. The local job runner keeps none. */
  static void report(TaskAttemptContext task, Exception error) throws IOException {
    Path path = new Path(task.getConfiguration().get("anabranch.failures"), task.getTaskAttemptID().toString());
    try (OutputStream file = path.getFileSystem(task.getConfiguration()).create(path)) {
      file.write(Wire.bytes(error instanceof IOException ? error.getMessage() : error));
    }
  }
}

package anabranch;

import java.io.*;
import java.net.URI;
import java.nio.file.Files;
import java.util.*;
import java.util.concurrent.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.mapreduce.*;
import org.apache.hadoop.mapreduce.lib.output.FileOutputFormat;

/** A Python process. It writes a task's one file, and is kept for the next task of this JVM. */
class Python {
  private static final Deque<Python> idle = new ConcurrentLinkedDeque<>();
  private static final Map<Python, String> busy = new ConcurrentHashMap<>();
  private final Process process;
  private final DataOutputStream in;
  private final StringBuffer said = new StringBuffer();
  private final Thread listener;

  interface Feeder {
    void feed(Python python) throws IOException, InterruptedException;
  }

  static void run(TaskInputOutputContext<?, ?, ?, ?> task, Feeder feeder)
      throws IOException, InterruptedException {
    Configuration settings = task.getConfiguration();
    try {
      Python python = idle.poll();
      (python == null || !python.process.isAlive() ? new Python(settings) : python).work(task, feeder);
    } catch (IOException | RuntimeException error) {
      Formats.report(task, error);
      throw error;
    }
  }

  /** The local job runner only interrupts the threads of a job that is killed. */
  static void end(String job) {
    busy.forEach((python, own) -> { if (own.equals(job)) python.process.destroyForcibly(); });
  }

  private Python(Configuration settings) throws IOException {
    String[] commands = settings.getRaw("anabranch.python").split("\n");
    Process started = null;
    for (int n = 0; started == null; n++) {
      try {
        started = new ProcessBuilder(commands[n], "-c", settings.getRaw("anabranch.stub")).start();
      } catch (IOException error) {
        if (n + 1 == commands.length) throw new IOException("No Python: " + String.join(", ", commands));
      }
    }
    process = started;
    in = new DataOutputStream(process.getOutputStream());
    listener = background(() -> {
      String console = System.getProperty("anabranch.console");
      OutputStream log = console == null ? System.err : new FileOutputStream(console, true);
      byte[] chunk = new byte[4096];
      for (int size; (size = process.getErrorStream().read(chunk)) > 0; ) {
        log.write(chunk, 0, size);
        said.append(Wire.text(Arrays.copyOf(chunk, size))).delete(0, Math.max(0, said.length() - 4096));
      }
      if (console != null) log.close();
      return null;
    });
  }

  void send(int input, byte[] frame) throws IOException {
    in.writeInt(input);
    Wire.write(in, frame);
  }

  /** Python answers only when it has read all of its input. */
  private void work(TaskInputOutputContext<?, ?, ?, ?> task, Feeder feeder)
      throws IOException, InterruptedException {
    Configuration settings = task.getConfiguration();
    Path path = new Path(FileOutputFormat.getWorkOutputPath(task), task.getTaskAttemptID().toString());
    Thread pulse = background(() -> {
      for (; ; Thread.sleep(1000)) task.progress();
    });
    busy.put(this, task.getJobID().toString());
    boolean done = false;
    try (OutputStream file = path.getFileSystem(settings).create(path)) {
      Wire.write(in, cached(task, "kit"));
      String small = settings.get("anabranch.program");
      Wire.write(in, small == null ? cached(task, "program") : Base64.getDecoder().decode(small));
      feeder.feed(this);
      in.writeInt(-1);
      in.flush();
      DataInputStream out = new DataInputStream(process.getInputStream());
      for (byte[] chunk; (chunk = Wire.read(out)).length > 0; ) file.write(chunk);
      done = true;
    } catch (IOException error) {
      if (!process.waitFor(1, TimeUnit.SECONDS)) throw error;
      listener.join(1000);
      throw new IOException("Python ended with code " + process.exitValue() + ".\n" + said);
    } finally {
      pulse.interrupt();
      busy.remove(this);
      if (done) idle.push(this);
      else process.destroyForcibly();
    }
  }

  /** On a cluster the cache's files are linked into the task's folder. The local runner's are at hand. */
  private static byte[] cached(TaskAttemptContext task, String name) throws IOException {
    String local = task.getConfiguration().get("anabranch.local." + name);
    return Files.readAllBytes((local == null ? new File("anabranch-" + name) : new File(URI.create(local))).toPath());
  }

  private static Thread background(Callable<Object> work) {
    Thread thread = new Thread(new FutureTask<>(work));
    thread.setDaemon(true);
    thread.start();
    return thread;
  }
}

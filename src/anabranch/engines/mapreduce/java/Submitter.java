package anabranch;

import java.io.*;
import java.net.URI;
import java.util.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.*;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.io.*;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapreduce.*;

/** Does in Hadoop what the client asks. Requests and answers are lists of byte strings. */
public class Submitter {
  private final Configuration settings = new JobConf();
  private final Map<String, Job> jobs = new HashMap<>();
  private Cluster cluster;

  public static void main(String[] arguments) throws IOException {
    DataInputStream in = new DataInputStream(System.in);
    DataOutputStream out =
        new DataOutputStream(new BufferedOutputStream(new FileOutputStream(FileDescriptor.out)));
    System.setOut(System.err);
    Submitter submitter = new Submitter();
    try {
      while (true) {
        List<byte[]> request = new ArrayList<>();
        for (int count = in.readInt(); count > 0; count--) request.add(Wire.read(in));
        List<Object> answer = new ArrayList<>(Arrays.asList(""));
        try {
          submitter.serve(Wire.text(request.remove(0)), request, answer);
        } catch (Exception | LinkageError error) {
          error.printStackTrace();
          answer = Arrays.asList(error.toString());
        }
        out.writeInt(answer.size());
        for (Object part : answer) Wire.write(out, part);
        out.flush();
      }
    } finally {
      submitter.abandon();
    }
  }

  /** The client has gone. */
  private void abandon() {
    for (Job job : jobs.values()) {
      try {
        job.killJob();
      } catch (IOException ignored) {
        // It is over, or out of reach.
      }
    }
    System.exit(0);
  }

  private void serve(String command, List<byte[]> given, List<Object> answer) throws Exception {
    String first = given.isEmpty() ? "" : Wire.text(given.get(0));
    if (command.equals("start")) {
      Wire.configure(settings, given);
      cluster = new Cluster(settings);
      answer.add(settings.get("mapreduce.framework.name", "local"));
      answer.add(FileSystem.get(settings).getHomeDirectory());
      answer.add(cluster.getClusterStatus().getTaskTrackerCount());
    } else if (command.equals("submit")) {
      Job job = Job.getInstance(cluster, Wire.configure(new JobConf(settings), given));
      for (String file : job.getConfiguration().getTrimmedStrings("anabranch.cached")) {
        job.addCacheFile(new URI(file));
      }
      job.submit();
      jobs.put(job.getJobID().toString(), job);
      answer.add(job.getJobID());
    } else if (command.equals("state")) {
      JobStatus status = jobs.get(first).getStatus();
      answer.add(status.getState());
      answer.add(status.getFailureInfo());
      if (status.isJobComplete()) jobs.remove(first);
    } else if (command.equals("kill")) {
      if (jobs.containsKey(first)) jobs.get(first).killJob();
      Python.end(first);
    } else if (command.equals("splits")) {
      answer.addAll(Formats.splits(Wire.configure(new JobConf(settings), given)));
    } else {
      Path path = new Path(first);
      onFile(command, path.getFileSystem(settings), path, given, answer);
    }
  }

  private void onFile(
      String command, FileSystem files, Path path, List<byte[]> given, List<Object> answer)
      throws IOException {
    if (files instanceof LocalFileSystem) files = ((LocalFileSystem) files).getRaw();
    if (command.equals("folder")) {
      files.mkdirs(path.getParent());
      FileSystem.mkdirs(files, path, new FsPermission("700"));
    } else if (command.equals("put")) {
      try (OutputStream file = files.create(path)) {
        file.write(given.get(1));
      }
    } else if (command.equals("get")) {
      byte[] data = new byte[Integer.parseInt(Wire.text(given.get(2)))];
      try (FSDataInputStream file = files.open(path)) {
        file.readFully(Long.parseLong(Wire.text(given.get(1))), data);
      }
      answer.add(data);
    } else if (command.equals("list")) {
      for (FileStatus file : files.exists(path) ? files.listStatus(path) : new FileStatus[0]) {
        answer.add(file.getPath().getName());
        answer.add(file.getLen());
      }
    } else {
      files.delete(path, true);
    }
  }
}

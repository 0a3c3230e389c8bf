import java.io.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.mapreduce.v2.MiniMRYarnCluster;

/** Real HDFS and YARN. It writes their settings into the folder that it is given. */
public class MiniCluster {
  public static void main(String[] arguments) throws Exception {
    Configuration settings = new Configuration();
    settings.set("hadoop.tmp.dir", arguments[0] + "/tmp");
    settings.set("dfs.namenode.fs-limits.min-block-size", "0");
    settings.set("dfs.blocksize", "1m");
    MiniDFSCluster hdfs = new MiniDFSCluster.Builder(settings, new File(arguments[0], "dfs")).build();
    settings.set("fs.defaultFS", hdfs.getURI().toString());
    settings.set("yarn.nodemanager.disk-health-checker.enable", "false");
    settings.set("yarn.resourcemanager.nodemanagers.heartbeat-interval-ms", "100");
    settings.set("yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms", "100");
    settings.set("yarn.app.mapreduce.am.staging-dir", "/staging");
    String quick = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx400m --add-opens=java.base/java.lang=ALL-UNNAMED";
    for (String name : new String[] {"yarn.app.mapreduce.am.command-opts", "mapreduce.map.java.opts", "mapreduce.reduce.java.opts"}) {
      settings.set(name, quick);
    }
    MiniMRYarnCluster yarn = new MiniMRYarnCluster("mini");
    yarn.init(settings);
    yarn.start();
    File draft = new File(arguments[0], "draft");
    try (OutputStream file = new FileOutputStream(draft)) {
      yarn.getConfig().writeXml(file);
    }
    for (String part : new String[] {"hdfs", "yarn", "mapred"}) {
      java.nio.file.Files.copy(draft.toPath(), new File(arguments[0], part + "-site.xml").toPath());
    }
    draft.renameTo(new File(arguments[0], "core-site.xml"));
    Thread.sleep(Long.MAX_VALUE);
  }
}

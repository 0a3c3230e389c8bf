package anabranch;

import java.io.*;
import java.nio.charset.StandardCharsets;
import java.util.List;
import org.apache.hadoop.conf.Configuration;

/** Byte strings, each after its length. */
class Wire {
  static byte[] read(DataInput in) throws IOException {
    byte[] data = new byte[in.readInt()];
    in.readFully(data);
    return data;
  }

  static void write(DataOutput out, Object part) throws IOException {
    byte[] data = part instanceof byte[] ? (byte[]) part : bytes(part);
    out.writeInt(data.length);
    out.write(data);
  }

  static byte[] bytes(Object text) {
    return String.valueOf(text).getBytes(StandardCharsets.UTF_8);
  }

  static String text(byte[] data) {
    return new String(data, StandardCharsets.UTF_8);
  }

  /** Names and values alternate. */
  static Configuration configure(Configuration settings, List<byte[]> pairs) {
    for (int n = 0; n < pairs.size(); n += 2) settings.set(text(pairs.get(n)), text(pairs.get(n + 1)));
    return settings;
  }
}

import com.tangosol.net.*;
import java.util.*;

/** A member of Coherence. It fills the cache "java", and prints the cache that each line names. */
public class CacheClient {
  public static void main(String[] arguments) throws Exception {
    Session session = Coherence.clusterMember().start().get().getSession();
    NamedCache<Object, Object> cache = session.getCache("java");
    cache.put("text", "é\n");
    cache.put("list", new ArrayList<>(List.of(1, 2.5, true)));
    cache.put("map", new HashMap<>(Map.of("a", 1)));
    cache.put("big", new java.math.BigInteger("1" + "0".repeat(30)));
    cache.put(7, 1L << 40);
    for (Scanner lines = new Scanner(System.in); lines.hasNextLine(); ) {
      TreeSet<String> entries = new TreeSet<>();
      session.getCache(lines.nextLine()).forEach((key, value) -> entries.add(key + "=" + shown(value)));
      System.out.println("cache " + entries);
    }
  }

  static String shown(Object value) {
    if (value instanceof Map) return "Map " + new TreeMap<>((Map<?, ?>) value);
    if (value instanceof Object[]) return "List " + Arrays.toString((Object[]) value);
    return (value instanceof List ? "List" : value.getClass().getSimpleName()) + " " + value;
  }
}

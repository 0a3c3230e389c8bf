import java.io.*;
import java.nio.charset.StandardCharsets;
import org.apache.spark.sql.SparkSession;

/** Runs each line of its input as SQL, and answers with one line: the rows as JSON, or the error. */
class SparkSql {
    public static void main(String[] given) throws Exception {
        var answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        var spark = SparkSession.builder().getOrCreate();
        var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = lines.readLine()) != null; ) {
            try {
                answers.println("[" + String.join(",", spark.sql(line).toJSON().collectAsList()) + "]");
            } catch (Throwable error) {
                answers.println(error.toString().replace('\n', ' '));
            }
        }
        spark.stop();
    }
}
